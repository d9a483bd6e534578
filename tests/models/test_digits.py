from models import digits


def test_the_demo_reaches_its_goal():
    assert digits.train() >= 0.97
