from kvscrub.cli import main

raise SystemExit(main())
