"""Jobs for the executor's tests. Workers import them by name."""

import os
import time


def act(job):
    if job == "hang":
        time.sleep(600)
    if job == "hoard":
        hoard = b"x" * 2**29
        time.sleep(len(hoard))
    if job == "crash":
        os._exit(7)
    if job == "raise":
        raise ValueError("no good")
    print("chatter on standard output")
    return job, os.getpid(), os.environ["OMP_NUM_THREADS"], os.environ.get("CUDA_VISIBLE_DEVICES")


def square_slowly(number):
    time.sleep(0.2)
    return number * number
