"""Tables, figures and the HTML report, built from stored results. No module here imports torch."""
