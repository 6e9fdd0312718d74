"""The calls between the front end, the engine core and the workers, and the types they carry.

A step needs no call: its ids travel in vLLM's `SchedulerOutput`, as a list or a `StepIds`.
"""
