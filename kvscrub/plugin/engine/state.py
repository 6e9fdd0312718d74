"""What kvscrub keeps on an engine core for several of its modules."""

from kvscrub.plugin.patching import Attachment
from kvscrub.plugin.settings import Settings

SETTINGS: Attachment[Settings] = Attachment("settings")
"""It is set once the engine's constructor has started the workers."""
