"""Compiles a kernel for each argument, and prints whether it was cached and its cubin's hash.

It starts when its standard input ends, after running what that holds.
"""

import hashlib
import sys

import tilewright
import tilewright.language as T


def make_fill(value):
    @T.prim_func
    def fill(X: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=32):
            T.fill(X, value)

    return fill


functions = [make_fill(int(value)) for value in sys.argv[1:]]
print("ready", flush=True)
exec(sys.stdin.read())
for function in functions:
    report = tilewright.compile(function, target="cuda:sm_80").report
    print("hit" if report.cached else "miss", hashlib.sha256(report.binary).hexdigest())
