from ftjobs.platforms.kubernetes.runner_pod import main

if __name__ == "__main__":
    main()
