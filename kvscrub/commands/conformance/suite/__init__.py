"""What every back end promises. Each test takes a `target`, which whoever runs them supplies."""
