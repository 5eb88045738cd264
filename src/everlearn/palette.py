"""The colours of every page and figure."""

INK, MUTED, GRID, WHITE = "#1c2430", "#5b6675", "#e2e6ec", "#ffffff"
# Okabe and Ito's palette, for colour-blind readers.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
BLUE, ORANGE = COLOURS[:2]
