"""Takes forget, retention and reset to the copies that offloading connectors keep.

| Module      | What it does                                                                |
|-------------|-----------------------------------------------------------------------------|
| `tiers`     | Is what those three call, and has the workers zero slots in the background  |
| `pools`     | Keeps each slot's tenant and age, for one connector's pool in host memory   |
| `files`     | Keeps each file's tenant, for one file tier, and deletes the files          |
| `file_ages` | Keeps the age of each file that this engine has stored or loaded            |
| `lmcache`   | Keeps each chunk's tenant and age, for LMCache's server, and has it deleted |
"""
