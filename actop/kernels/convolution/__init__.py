"""actop's own convolutions. Both back ends see one as a matrix product with gathered operands."""
