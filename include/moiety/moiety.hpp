// The whole C++ API.
#pragma once

#include "moiety/backend.hpp"
#include "moiety/dispatcher.hpp"
#include "moiety/error.hpp"
#include "moiety/experts.hpp"
#include "moiety/graph.hpp"
#include "moiety/inspect.hpp"
#include "moiety/layer.hpp"
#include "moiety/linear.hpp"
