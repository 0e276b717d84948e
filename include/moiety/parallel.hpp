// A layer over several ranks.
#pragma once

#include "moiety/communicator.hpp"
