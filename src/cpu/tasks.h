// Roles that wait for each other, as coroutines.
#pragma once

#include "passes/context.h"

namespace tilewright::cpu {

/// Makes a role of each branch on a range of threads that holds a barrier, however few they are.
Block find_waiting_roles(const Block& body, const Context& context);

/// What in the kernel neither loops over its threads nor coroutines can do, if anything. Waiting
/// roles must have been found.
std::optional<Remark> find_obstacle(const Launch& kernel);

/// Barriers between roles become counters and `Await`s; one within a role becomes a `SyncRole`.
/// Roles that may wait for each other are gathered in a `Share`, whose statements are one `Role`
/// for each coroutine. It ends when all of them have.
Block form_tasks(const Block& body, const Context& context);

}  // namespace tilewright::cpu
