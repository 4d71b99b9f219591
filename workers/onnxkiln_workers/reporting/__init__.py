"""Every sentence, table and chart about a result. No model library is loaded."""
