"""What a running pod uses: rates, history, figures and findings."""
