"""What every stage runs on: sessions, graph files and the machine."""
