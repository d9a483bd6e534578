from tilegrad_tools.aliases import alias

alias(__name__, "tilegrad.xl.addons")
