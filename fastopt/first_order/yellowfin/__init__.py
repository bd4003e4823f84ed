"""YellowFin (Zhang and Mitliagkas, 2017): momentum SGD that tunes its own settings."""
