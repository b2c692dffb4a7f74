from gradloc._cli import main

raise SystemExit(main())
