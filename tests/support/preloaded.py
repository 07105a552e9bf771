"""What the server that forks the tests' workers loads once. Each would spend a second on it."""

import gc

import h5py  # noqa: F401
import pytest  # noqa: F401
import torch._dynamo  # noqa: F401

import distsess.engine.sharding.strategy  # noqa: F401
from distsess.store.decoding import adapter_of
from distsess.store.lease import Holder
from distsess.store.manifest import Manifest
from tests.support.toy import settings

settings("run")
for kind in (Holder, Manifest):
    adapter_of(kind)
gc.freeze()
