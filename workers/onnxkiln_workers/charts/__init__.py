"""Charts as SVG, for the artifact and the dashboard alike. No model library is loaded."""
