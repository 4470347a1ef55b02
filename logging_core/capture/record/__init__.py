"""What a run is made of, besides its rows: configuration, sources and packages."""
