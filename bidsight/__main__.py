from bidsight.cli import main

main()
