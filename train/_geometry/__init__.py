"""Where residuals are evaluated."""
