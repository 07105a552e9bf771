"""Workers on Ray Train, and Ray jobs. Nothing else imports Ray."""
