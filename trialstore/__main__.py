from trialstore._cli import main

main()
