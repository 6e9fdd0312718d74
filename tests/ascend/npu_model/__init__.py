"""A model of an Ascend NPU, for machines that have none.

It proves selection, addressing, ordering and counts of calls. It cannot prove what CANN does, or
how fast. Its rules restate torch_npu's source and CANN's reference, and `traced.py` lists
the operations that it accepts from kvscrub.
"""
