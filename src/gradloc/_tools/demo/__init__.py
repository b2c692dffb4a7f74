"""The demo: stand-ins that run a real trainer on CPU, and a planted fault. No training code imports this."""
