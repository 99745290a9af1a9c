from vera_tools.cli.main import main

main()
