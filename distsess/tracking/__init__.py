"""Views of a run: the console and its log, the picture, the history table and the trackers."""
