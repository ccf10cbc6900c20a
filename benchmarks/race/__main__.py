from benchmarks.race.run import main

main()
