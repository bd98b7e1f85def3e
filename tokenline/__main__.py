from tokenline.cli.main import main

main()
