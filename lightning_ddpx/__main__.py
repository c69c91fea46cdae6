from lightning_ddpx.cli import main

if __name__ == "__main__":
    main()
