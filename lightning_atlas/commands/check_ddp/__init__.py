"""`lightning-atlas check-ddp`: several processes against one."""
