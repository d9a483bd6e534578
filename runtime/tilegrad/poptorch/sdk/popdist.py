from tilegrad.aliases import alias

alias(__name__, "tilegrad.popdist")
