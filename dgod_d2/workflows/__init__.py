"""Complete jobs that combine the trainer and the methods: training, adaptation and comparison."""
