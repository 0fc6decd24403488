"""Adapters that make a runtime misbehave. They import no torch, so their worker restarts quickly."""

import os
import time


class CrashOnSilence:
    def outputs(self, tensors):
        if not tensors["y"].any():
            os._exit(3)
        return tensors


class HangOnSilence:
    def outputs(self, tensors):
        if not tensors["y"].any():
            time.sleep(600)
        return tensors


class WrongOnce:
    calls = 0

    def outputs(self, tensors):
        WrongOnce.calls += 1
        return {"y": tensors["y"] + (WrongOnce.calls == 5)}
