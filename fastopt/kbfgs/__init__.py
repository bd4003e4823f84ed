"""K-BFGS (Goldfarb, Ren and Bahamou, 2020)."""
