#pragma once

namespace vramp::python {

/// Makes each vramp::Error arrive as its class in vramp._base.errors.
void register_errors();

}  // namespace vramp::python
