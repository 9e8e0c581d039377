"""What is to be solved: equations and conditions, reduced to residual terms over regions."""
