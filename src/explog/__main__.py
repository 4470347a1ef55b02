from explog.cli.main import main

main()
