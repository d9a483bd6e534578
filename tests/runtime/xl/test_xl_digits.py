from models import xl_digits


def test_the_model_learns():
    assert xl_digits.train() >= 0.96
