"""A shim, first on a child process's path: it turns the aliases on, and one replaces it."""

if __name__ == "__main__":
    from rillflow.framework._doctor import main

    main()
else:
    from rillflow.mock_torch._switch import inherit

    inherit(__name__)
