"""Forks, and then exits, while another thread keeps the pool at work."""

import os
import threading

import numpy as np

from tilewright import ops


def check():
    assert (ops.rms_norm(np.full((500, 256), 3, np.float32), eps=0.0) == 1).all()


def keep_busy():
    while True:
        check()


check()
threading.Thread(target=keep_busy, daemon=True).start()
for _ in range(100):
    if os.fork() == 0:
        check()
        os._exit(0)
    assert os.wait()[1] == 0
print("done")
