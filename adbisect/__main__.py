from adbisect.cli.main import main

main()
