"""The decisions, as pure functions of plain data. Nothing here touches a process or a clock."""
