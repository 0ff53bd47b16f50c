#pragma once

// The whole public interface. Whatever names vramp::detail, in its signature too, is the library's
// own and may change in any release.

#include "vramp/batch.hpp"
#include "vramp/bundle.hpp"
#include "vramp/checkpoint.hpp"
#include "vramp/deadline.hpp"
#include "vramp/device.hpp"
#include "vramp/dtype.hpp"
#include "vramp/error.hpp"
#include "vramp/file.hpp"
#include "vramp/installation.hpp"
#include "vramp/manager.hpp"
#include "vramp/native.hpp"
#include "vramp/op_error.hpp"
#include "vramp/process.hpp"
#include "vramp/region.hpp"
#include "vramp/resident.hpp"
#include "vramp/resource.hpp"
#include "vramp/save.hpp"
#include "vramp/stream.hpp"
#include "vramp/suspension.hpp"
#include "vramp/version.hpp"
