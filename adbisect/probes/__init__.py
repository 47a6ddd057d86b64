"""All that runs beside the program under test. Only this layer imports torch."""
