"""What a vendor implements so that the plugin can clear the cache of its model runners."""
