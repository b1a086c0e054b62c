"""The server's processes: a supervisor, the engine, and the HTTP workers, which run the application in `app.api`."""
