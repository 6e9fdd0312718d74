from kvscrub.commands.cli import main

raise SystemExit(main())
