from resil.cli import main

main()
