"""The database: its tables, their migrations, and the rows of jobs."""
