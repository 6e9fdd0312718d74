"""The plugin's settings that apply only on Ascend."""

ATTENTION_SETTING = "KVSCRUB_ASCEND_ATTENTION"
SETTINGS = {ATTENTION_SETTING: ("auto", "all", "needed")}
