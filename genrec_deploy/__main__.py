from genrec_deploy.cli import main

if __name__ == "__main__":
    main()
